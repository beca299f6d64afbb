"""safetensors: one file, or shards that a JSON file lists."""
