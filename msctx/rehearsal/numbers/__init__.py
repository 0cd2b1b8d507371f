"""MindFormers' real model on the CPU, against a reference that reads only the Hugging Face folder."""
