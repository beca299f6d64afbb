"""What TensorFlow's formats share: the table, messages, object graph and state file."""
