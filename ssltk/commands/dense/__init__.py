"""What `segment`, `anomalies` and `export` share: learning from masks, or from good images."""
