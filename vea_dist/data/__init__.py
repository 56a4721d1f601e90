"""Images, labels and webdataset shards."""
