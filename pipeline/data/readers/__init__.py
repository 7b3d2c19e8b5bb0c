"""Discovery of images, labels and splits in a directory, a label table or an archive."""
