"""What uses the model endpoint: judges, explanations of alerts, and fact search by meaning."""
