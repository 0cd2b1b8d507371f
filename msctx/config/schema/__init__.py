"""What MindSpore and MindFormers accept: tables, and the kinds of value that they hold."""
