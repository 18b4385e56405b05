"""The group scenario: the members of a checkpoint group read one topic and share a store."""
