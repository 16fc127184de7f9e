"""Polynomials as chains of symmetric products.

A stage is X ← q(A)·X with A = X·Xᵀ, which takes each singular value x to x·q(x²). With P₀ = A,
each product appends one matrix, and the last plus a multiple of the identity is q(A):

    Pᵢ₊₁ = alpha · Pᵢ·R + Σⱼ weights[j] · Pⱼ

With R = A this is Horner's rule, which computes any polynomial and adds one to its degree with
each product. With R = Pᵢ each product doubles the degree. Four squarings reach only some
polynomials of degree 16, but those approximate A^(-1/2) almost as well as the best of all.
"""

from dataclasses import dataclass

JORDAN = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class Product:
    alpha: float
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Stage:
    products: tuple[Product, ...]
    shift: float
    squares: bool = True  # R is Pᵢ, or else A


def horner(polynomial: tuple[float, ...]) -> Stage:
    """The stage for an odd polynomial, given by its coefficients of x, x³, x⁵, ..."""
    shift, *rest = polynomial
    alpha, *weights = reversed(rest + [0.0] * (2 - len(rest)))
    products = (Product(1.0 if i else alpha, (weight,)) for i, weight in enumerate(weights))
    return Stage(tuple(products), shift, squares=False)


# Two stages of degree 33 in x, printed by scripts/fit_schedule.py. One longer stage would save
# a pass over X, but its slope at zero would magnify the rounding of A in float16 without bound.
DEFAULT = (
    Stage(
        (
            Product(8, (-9.90895211,)),
            Product(2, (1.81406506, 7.0613323)),
            Product(2, (4.23302771, -0.411237589, 14.299991)),
            Product(0.0696230297, (0.586657106, 0.320860803, -0.0578514393, 2.55988126)),
        ),
        shift=24.2206122,
    ),
    Stage(
        (
            Product(8, (-10.3521932,)),
            Product(2, (1.34134211, 7.75459187)),
            Product(2, (2.58817665, -0.633161607, 18.6007381)),
            Product(0.0138962017, (-1.03822398, 0.682496261, 0.19044949, 0.969924092)),
        ),
        shift=21.6426287,
    ),
)
