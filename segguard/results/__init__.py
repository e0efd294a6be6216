"""What a check writes: `report.json`, the result store, and the output directory that contains them."""
