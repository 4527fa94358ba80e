"""Reading and evaluating jaxprs. Nothing here knows a loop."""
