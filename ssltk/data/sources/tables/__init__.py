"""Label tables: from bytes to rows, from columns to roles, and from cells to the images that they name."""
