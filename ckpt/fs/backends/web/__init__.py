"""Web servers and the Hugging Face Hub."""
