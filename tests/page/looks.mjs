// Checks that run inside the page. Each gives a list of what is wrong.

// Text whose contrast is below the 4.5 to 1 that WCAG asks for.
export function lowContrast () {
  const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true })
  const luminance = colours => {
    for (const colour of colours) Object.assign(canvas, { fillStyle: colour }).fillRect(0, 0, 1, 1)
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map(value => value / 255).map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue
  }
  const backgrounds = element => element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : []
  const hasText = element => [...element.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim())
  return [...document.body.querySelectorAll('*')].filter(element => hasText(element) && element.checkVisibility()).flatMap(element => {
    const behind = backgrounds(element)
    const [dark, light] = [luminance(behind), luminance([...behind, getComputedStyle(element).color])].sort((a, b) => a - b)
    const contrast = (light + 0.05) / (dark + 0.05)
    return contrast < 4.5 ? [`${element.textContent}: ${contrast.toFixed(1)}`] : []
  })
}

// Whatever sticks out of its card or of the window.
export function layoutFaults () {
  const sticksOut = element => {
    const edge = element.parentElement.closest('.card')?.getBoundingClientRect().right ?? innerWidth
    return element.checkVisibility() && element.getBoundingClientRect().right > edge + 1
  }
  return [...document.body.querySelectorAll('*')].filter(sticksOut).map(element => element.outerHTML.slice(0, 100))
}
