"""From encoders and images to features, scores and a verdict."""
