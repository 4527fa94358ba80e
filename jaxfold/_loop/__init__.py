"""The loop that every jaxfold call becomes, and rewrites from loops to loops. Knows no target."""
