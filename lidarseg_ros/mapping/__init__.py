"""Static semantic maps of whole drives, and the labels that they give each scan in hindsight."""
