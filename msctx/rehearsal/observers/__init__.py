"""Inside a rehearsed rank: watching what MindFormers' trainer builds and loads. These modules import MindSpore."""
