"""Tables, trees, values and messages, as the commands print them."""
