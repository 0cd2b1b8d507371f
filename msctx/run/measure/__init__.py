"""`msctx measure`: timing a cluster's cards and links."""
