"""From a model and some images to features. Commands and evaluation both go this way."""
