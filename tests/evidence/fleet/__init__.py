"""What the copier and the group share: like processes, which read one topic and can be killed."""
