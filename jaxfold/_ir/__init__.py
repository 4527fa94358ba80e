"""The tile IR: its nodes, their algebra and rounding rules, and a rewriter, a printer and a verifier."""
