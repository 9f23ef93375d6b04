"""Reading and converting what earlier releases stored: params, models, outputs, MLflow runs and projects."""
