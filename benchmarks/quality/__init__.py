"""The test quality that each mode reaches, on models with learned interactions."""
