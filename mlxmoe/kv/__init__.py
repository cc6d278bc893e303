"""Key/value caches: one for each sequence, those kept as prefixes, and their manager."""
