"""Event streams: recordings of cameras and data sets, and the count images that ESR trains on."""
