"""Values and the rules about them: names, layouts, routing, messages, events and errors.

This is the lowest layer, so every other one may import it. It opens no socket and needs no event
loop.
"""
