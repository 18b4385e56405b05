"""Values: names, layouts, messages, events and errors. No I/O."""
