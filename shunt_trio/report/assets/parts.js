// Shows what a sum of money paid for, in the parts of `shunt why`.

/**
 * Makes a row for each part that is not zero, the largest first.
 * `labels` has the words for each part. Without `hasDollars`, only the shares are shown.
 */
function partMeters(parts, labels, hasDollars = true) {
  const ranked = Object.entries(parts).filter(([, amount]) => amount > 0);
  ranked.sort(([, a], [, b]) => b - a);
  const total = ranked.reduce((sum, [, amount]) => sum + amount, 0);
  const row = ([part, amount]) => {
    const share = element("span.share", percent(amount / total));
    return meter(labels[part], amount / ranked[0][1], part, hasDollars && `${cents(amount)} `, share);
  };
  return element(".meters", ranked.map(row));
}
