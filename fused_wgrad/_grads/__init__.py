"""Where a gradient goes, and its norm."""
