"""What MindFormers or MindSpore says when it fails on the bad example of each rule."""

import collections

REASONS = collections.defaultdict(lambda: "@@")
