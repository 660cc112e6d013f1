"""Composable data augmentation: each transform is called as `transform(scan, random)`."""
