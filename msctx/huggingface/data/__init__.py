"""Fine-tuning data, from the user's files to rows of tokens that MindFormers reads rightly.

`files` yields records, `samples` gives them a meaning, `chat` and `encoding` make their tokens, `store` keeps those,
and `packing` and `rows` write the file. `prepare` has the order of the steps.
"""
