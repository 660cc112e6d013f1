<?xml version="1.0" encoding="UTF-8"?>
<!-- A receive buffer with room for several clouds, as far as net.core.rmem_max allows. -->
<CycloneDDS xmlns="https://cdds.io/config">
  <Domain Id="any">
    <General>
      <MaxMessageSize>65500B</MaxMessageSize>
    </General>
    <Internal>
      <SocketReceiveBufferSize max="32MiB"/>
    </Internal>
  </Domain>
</CycloneDDS>
