"""The checkpoint consumer: readers whose positions the caller keeps."""
