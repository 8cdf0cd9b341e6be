"""Files and folders, whether they lie on disk, in a bucket or on the hub."""
