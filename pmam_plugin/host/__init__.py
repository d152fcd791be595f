"""The only code that knows DESED_task: what the patches call, and what applies them."""
