"""`nt.check_gradients`: a function's Jacobian from autograd, against finite differences."""
