"""From what a user typed to a `Location`, and the plugins that serve its scheme."""
