"""What a model file declares: its metadata schema, classes and input layouts."""
