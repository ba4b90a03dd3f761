"""The versioned record format: what each rank writes while it runs, and how it is read back."""
