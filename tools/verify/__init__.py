"""Does an export compute its source's model? `verification.verify` is the way in."""
