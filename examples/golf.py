"""An ODE solver with early exit: golf balls fly until they land. Compares it with Diffrax, and saves a plot."""

import argparse

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.figure
from comparing import compare

import jaxfold as jf

GRAVITY, DRAG, LIFT = 9.81, 0.0048, 0.003
DT, MOST_STEPS = 0.01, 4096


def slope(ball):
    _, _, vx, vy = ball
    speed = jnp.sqrt(vx**2 + vy**2)
    return vx, vy, -speed * (DRAG * vx + LIFT * vy), speed * (LIFT * vx - DRAG * vy) - GRAVITY


def has_landed(ball):
    return ball[1] < 0


def fly(ball):
    """Heun's method. The steps after the landing cost nothing, in either pass."""

    def step(ball, _):
        first = slope(ball)
        second = slope([y + DT * k for y, k in zip(ball, first)])
        return tuple(y + DT / 2 * (k + m) for y, k, m in zip(ball, first, second))

    return jf.fold(step, ball, length=MOST_STEPS, until=has_landed)


def diffrax_fly(ball):
    term, event = diffrax.ODETerm(lambda t, y, _: slope(y)), diffrax.Event(lambda t, y, args, **_: has_landed(y))
    solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0, jnp.inf, DT, ball, event=event, max_steps=MOST_STEPS)
    return tuple(y[0] for y in solution.ys)


def shots(fly):
    """For each angle and speed: how far the ball carries, and the derivative of that by the angle."""

    def carry(degrees, speed):
        angle, zero = jnp.radians(degrees), jnp.zeros_like(speed)
        x, y, vx, vy = fly((zero, zero, speed * jnp.cos(angle), speed * jnp.sin(angle)))
        return x - y * vx / vy  # Back along the last step, to the ground.

    return jax.vmap(jax.vmap(jax.value_and_grad(carry)))


def plot(path, degrees, speeds, carries, derivatives):
    figure = matplotlib.figure.Figure(layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.contourf(degrees, speeds, carries, 20), label="carry, m")
    axes.contour(degrees, speeds, derivatives, [0], colors="white")
    axes.set(xlabel="angle, degrees", ylabel="speed, m/s", title="The best angle, where the derivative is 0")
    figure.savefig(path)


def main(side=64, output="golf.png"):
    launches = jnp.meshgrid(jnp.linspace(5, 60, side), jnp.linspace(20, 80, side))
    error = compare(f"{side**2} flights and their gradients", shots(fly), "Diffrax", shots(diffrax_fly), *launches)
    plot(output, *launches, *jax.jit(shots(fly))(*launches))
    print("saved", output)
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--output", default="golf.png")
    main(**vars(parser.parse_args()))
