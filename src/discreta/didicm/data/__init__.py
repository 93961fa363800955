"""From labelled images to a network's input: splits, preprocessing, augmentation and batches."""
