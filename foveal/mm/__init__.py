"""From bytes or a link to a picture. Knows no model."""
