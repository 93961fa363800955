"""Images, labels and captions as users bring them, and the order in which they train."""
