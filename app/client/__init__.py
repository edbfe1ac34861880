"""The Python client."""

from hopmix.app.client.client import AsyncClient, Client
from hopmix.app.client.recording import Recording
from hopmix.app.client.results import Frame, HopmixError, Prediction

__all__ = ["AsyncClient", "Client", "Frame", "HopmixError", "Prediction", "Recording"]
