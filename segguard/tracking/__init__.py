"""MLflow: uploading checks, downloading models and earlier checks, and verdicts in the model registry."""
