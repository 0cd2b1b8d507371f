"""Hugging Face's side of a job: a model's folder, its tokens and chat data, and its weights in both directions."""
