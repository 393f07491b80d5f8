"""The labels' conditional density, as a sum of terms that update locally."""
