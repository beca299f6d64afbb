"""What needs no I/O and no format: dtypes, geometry, keys, trees and the `Source`."""
