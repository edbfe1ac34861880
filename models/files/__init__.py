"""Reading and writing photos, depth maps and label maps."""
