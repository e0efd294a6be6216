"""The gate turns stored results and a policy's thresholds into metrics, rule results and a verdict."""
