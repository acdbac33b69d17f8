"""Op views as operations of OpenVINO's opset 13."""
