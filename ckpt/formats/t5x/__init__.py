"""T5X's folders: a Flax file that names zarr arrays beside it."""
